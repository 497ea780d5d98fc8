---
infiniband_ipoib: false
