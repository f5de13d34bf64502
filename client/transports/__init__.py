"""One way to carry calls for each binding. A transport tries once; `link` does the rest."""
