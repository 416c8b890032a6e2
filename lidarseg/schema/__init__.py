"""The data model: class codes and maps, delivery profiles, architectures, feature specs and model metadata."""
