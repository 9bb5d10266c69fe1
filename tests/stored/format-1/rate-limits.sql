PRAGMA journal_mode = WAL;
PRAGMA user_version = 1;
PRAGMA application_id = 1634169708;
CREATE TABLE counters (key TEXT PRIMARY KEY, used INTEGER, expires REAL) WITHOUT ROWID;
INSERT INTO counters VALUES ('LIMITER/ccba8adccab1d1c3f77beb5637e6f096/2/30/year', 1, 2731315329.284609);
CREATE INDEX by_expiry ON counters (expires);
