"""The bytes of the pages: tensors for device and host, files for disk, and the threads that copy them."""

from kvcache.storage.shared_folder import SharedFolderConnector
from kvcache.storage.tiered import TieredStorage

__all__ = ["SharedFolderConnector", "TieredStorage"]
