"""One name for a routed layer's op, with a bias or without."""

from . import BiasedExpertFfnGradOp, BiasedExpertFfnOp, ExpertFfnGradOp, ExpertFfnOp

RoutedOp = ExpertFfnOp | BiasedExpertFfnOp
RoutedGradOp = ExpertFfnGradOp | BiasedExpertFfnGradOp
