"""What a user asks for, and the plan that follows from it."""
