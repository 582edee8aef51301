"""The client for `s3://`, which orbax and JAX's cache get from fsspec too."""

from typing import Any

import s3fs


class S3FileSystem(s3fs.S3FileSystem):
    """Makes no folders. To make one, s3fs would try to create any bucket that it may not list."""

    async def _mkdir(self, path: str, *args: Any, **options: Any) -> None:
        if not self.split_path(path)[1]:
            await super()._mkdir(path, *args, **options)

    mkdir = s3fs.core.sync_wrapper(_mkdir)
