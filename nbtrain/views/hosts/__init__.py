"""The places that show a view: a notebook's cell, a widget and a terminal."""
