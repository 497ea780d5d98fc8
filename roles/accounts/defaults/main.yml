---
accounts_users: []
