"""Images: decoding, preprocessing, datasets, transforms and loaders."""
