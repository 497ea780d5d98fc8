---
argument_specs:
  inventory:
    short_description: A folder that all hosts share, over NFS
    options:
      shared_folder_path:
        type: path
        description: Such as `/shared`. Unset, none.
      shared_folder_source:
        type: str
        description: An export that exists, as `SERVER:/PATH`. Unset, the controller exports the folder.
      shared_folder_mount_options:
        type: str
        default: hard,vers=4.2
        description: NFS's mount options. `nosuid` and `nodev` are added, unless these have `suid` or `dev`.
