"""Give each party a folder with its key and the roster.

In real use each party makes its own key, and the roster is passed around by a way that the server
does not control.
"""

import sys
from pathlib import Path

from secure_fed.aggregation import Roster, SigningKey

out, count = Path(sys.argv[1]), int(sys.argv[2])
server, clients = SigningKey.generate(), {f"client{n}": SigningKey.generate() for n in range(count)}
public = {name: key.public for name, key in clients.items()}
roster = Roster("example", server.public, public)
for name, key in {"server": server, **clients}.items():
    key.save(out / name / "key.pem")
    roster.save(out / name / "roster.toml")
