"""The explanation methods, behind the `ExplanationMethod` protocol."""
