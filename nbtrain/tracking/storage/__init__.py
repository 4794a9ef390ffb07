"""Where runs lie: a local folder, Drive or an object store, behind one interface."""
