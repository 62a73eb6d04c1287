from d9m._scopes import Hook

HOOKS: list[Hook] = []
