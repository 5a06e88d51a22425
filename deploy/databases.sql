-- The postgres image runs this once, with psql. Toolgate and Temporal each get a role
-- that cannot connect to the other's databases.
\getenv toolgate_password TOOLGATE_DB_PASSWORD
\getenv temporal_password TEMPORAL_DB_PASSWORD

CREATE ROLE toolgate LOGIN PASSWORD :'toolgate_password';
CREATE ROLE temporal LOGIN PASSWORD :'temporal_password';

CREATE DATABASE toolgate OWNER toolgate;
CREATE DATABASE temporal OWNER temporal;
CREATE DATABASE temporal_visibility OWNER temporal;
REVOKE ALL ON DATABASE toolgate, temporal, temporal_visibility FROM PUBLIC;
