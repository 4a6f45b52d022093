"""Names in built libraries."""


def mangle_module_name(mod_name: str) -> str:
    return f"tvmgen_{mod_name}" if mod_name else "tvmgen"
