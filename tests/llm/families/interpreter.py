from fucina.llm.evidence.interpreter import interpret, log_softmax

__all__ = ["interpret", "log_softmax"]
