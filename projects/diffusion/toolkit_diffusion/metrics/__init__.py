"""FID and KID: the distances, the feature extractors and the reference statistics."""
