"""Captioning: caption files, photos and their features, tokenisers, scorers, demo scenes and the gallery."""
