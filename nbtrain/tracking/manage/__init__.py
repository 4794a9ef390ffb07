"""An opened run, and looking after it: filters, tags, amendments and deleting."""
