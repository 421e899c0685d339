"""Which of its cards the node offers, and the ResourceSlices that say so."""
