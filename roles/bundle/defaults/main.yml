---
bundle_file: null
bundle_sha256: null
