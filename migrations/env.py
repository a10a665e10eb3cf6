"""Alembic's entry point. sweepctl hands it a connection that already holds the upgrade lock."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], render_as_batch=True, transactional_ddl=True)
with context.begin_transaction():
    context.run_migrations()
