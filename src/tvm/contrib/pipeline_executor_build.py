"""There are no pipelines of models, as in a TVM that was built without them."""


def pipeline_executor_build_enabled() -> bool:
    return False
