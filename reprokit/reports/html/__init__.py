"""Pages that are one offline file each. All is in the markup, and a script only sorts and filters the tables."""

from reprokit.reports.html.compare import compare_page as compare_page
from reprokit.reports.html.locate import locate_page as locate_page
from reprokit.reports.html.replay import replay_page as replay_page
