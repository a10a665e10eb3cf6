"""The live page of `sweepctl ui`. It only reads, through what `app` offers to every command."""
