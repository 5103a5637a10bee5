"""The response cache: one store for all models, and the Servable that puts it in front of one."""
