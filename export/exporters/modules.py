"""A PyTorch classifier as an fp32 graph with the `image` input."""

from dataclasses import replace

from export.graph.builder import GraphBuilder
from sdk.core.dependencies import import_optional
from sdk.models.classifier import Classifier


def trace_classifier(classifier: Classifier) -> tuple[Classifier, GraphBuilder]:
    """Return the classifier with the metadata that its module states, and the graph of a copy of the module."""
    tracing = import_optional("export.graph.tracing", "train")
    modules = import_optional("sdk.runtimes.pytorch.modules", "train")
    probing = import_optional("sdk.runtimes.pytorch.probing", "train")
    module = modules.copy_module(modules.unwrap_module(modules.require_module(classifier.model)))
    modules.dequantize_dynamic_layers(module)
    probed = probing.probe_module(replace(classifier, model=module.float().cpu()))
    return probed.classifier, GraphBuilder(tracing.trace_probed_module(probed))
