"""Reading the manual's pages."""

import re

from tests.conftest import REPOSITORY

TASKS = REPOSITORY / "docs/tasks"
REFERENCE = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
PAGES = [*REFERENCE, *sorted(TASKS.glob("*.md")), REPOSITORY / "CHANGELOG.md"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)
