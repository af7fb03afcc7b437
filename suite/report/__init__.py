"""Terminal, Markdown, JUnit and HTML, all from one verdict."""
