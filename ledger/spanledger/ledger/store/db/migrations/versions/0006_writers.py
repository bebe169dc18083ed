"""The size of a step whose text is not kept."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("spanledger_steps", sa.Column("chars", sa.BigInteger))
