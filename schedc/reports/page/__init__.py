"""A schedule as one self-contained web page, and in short for a notebook.

`layout` places chips and links, `film` and `holdings` work out what happens to them round by
round, `drawing` and `document` write that as markup, and player.js animates it.
"""

from schedc.reports.page.document import compact, full

__all__ = ["compact", "full"]
