"""Classic programs clear the compiler's cache between builds. Ours goes by content, so it is never stale."""


class TECompiler:
    def clear(self) -> None:
        pass


get = TECompiler
