"""--weights-from: copies the weights from a ready worker, where that is faster than the Hub."""
