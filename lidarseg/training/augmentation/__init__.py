"""Random changes of training windows that stand in for other scanners, landscapes and structures."""
