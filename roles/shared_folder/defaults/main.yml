---
shared_folder_path: null
shared_folder_source: null
shared_folder_mount_options: hard,vers=4.2
