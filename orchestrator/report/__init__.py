"""Charts and the offline HTML report."""

import logging

# As it loads, it would tell of its font cache, and of a home folder that it cannot write.
logging.getLogger("matplotlib").setLevel(logging.ERROR)
