"""What the commands and the pytest plugin print or write: lines of text, JSON, JUnit XML, HTML and Markdown."""
