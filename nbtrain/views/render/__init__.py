"""From a snapshot to text, SVG, HTML and the front end's bytes."""
