"""Running a model on a survey: devices, the classifier, postprocessing, and output records."""
