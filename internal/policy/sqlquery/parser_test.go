package sqlquery_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"toolgate/internal/policy/sqlquery"
)

var readOnlyStatements = []string{
	"SELECT 1",
	"select * from orders; -- all of them\r\n",
	"/* report */ SELECT o.*, u.name AS \"User Name\" FROM public.orders o LEFT OUTER JOIN users AS u ON u.id = o.user_id WHERE note = 'it''s; DELETE FROM t'",
	"WITH RECURSIVE t(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM t WHERE n < 5), u AS MATERIALIZED (VALUES (1, 2)) SELECT * FROM t, u",
	"SELECT date_trunc('month', created_at)::date m, count(*) FILTER (WHERE total > 1.5e3), count(DISTINCT id) FROM t WHERE d > now() - interval '7 days' GROUP BY 1 HAVING sum(x) > 0 ORDER BY 2 DESC NULLS LAST LIMIT 10 OFFSET 5",
	"SELECT rank() OVER w, sum(x) OVER (PARTITION BY a ORDER BY b ROWS BETWEEN UNBOUNDED PRECEDING AND CURRENT ROW), avg(x) OVER () FROM t WINDOW w AS (ORDER BY b)",
	"SELECT DISTINCT ON (a) a, j->>'k', tags[1], ARRAY[1, 2], x::numeric(10, 2), CAST(y AS double precision) FROM t WHERE a IS NOT DISTINCT FROM $1 AND j @> '{}' AND b ILIKE ANY (ARRAY['a%'])",
	"SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY a), string_agg(b, ',' ORDER BY b), extract(year FROM d AT TIME ZONE 'UTC'), substring(s FROM 1 FOR 2), position('a' IN s), trim(BOTH ' ' FROM s), left(s, 1) FROM t",
	"SELECT CASE WHEN a NOT BETWEEN 1 AND 2 THEN 'x' WHEN b IS NULL THEN NULL ELSE coalesce(c, '') END FROM t WHERE NOT EXISTS (SELECT 1 FROM u) AND a NOT IN (1, 2) AND (a, b) IN (SELECT a, b FROM u) AND s ~ '\\d+'",
	"(SELECT a FROM t ORDER BY a LIMIT 1) UNION (SELECT b FROM ((SELECT 1 b) EXCEPT (SELECT 2)) x) FETCH FIRST 5 ROWS ONLY",
	"SELECT g.day, e.value FROM generate_series(DATE '2030-01-01', current_date, interval '1' day) AS g(day) CROSS JOIN LATERAL jsonb_each(j) e GROUP BY GROUPING SETS ((a), ()), ROLLUP (b)",
	"SELECT `order id`, GROUP_CONCAT(DISTINCT a ORDER BY a SEPARATOR ', '), IF(a, 1, 0) FROM `shop`.`orders` JOIN b USING (id) WHERE d > DATE_SUB(NOW(), INTERVAL 7 DAY) AND a = ? GROUP BY 1 WITH ROLLUP LIMIT 5, 10",
	"SELECT strftime('%Y', d), größe, updated_at, t.update FROM t WHERE a GLOB :pattern ORDER BY name COLLATE NOCASE",
	"EXPLAIN SELECT 1", "EXPLAIN (FORMAT JSON, COSTS off) SELECT 1", "EXPLAIN QUERY PLAN SELECT 1", "SHOW TABLES LIKE 'a%'", "DESCRIBE shop.orders",
	"EXPLAIN ANALYZE SELECT 1", "PRAGMA table_info('orders');", "PRAGMA table_list", "SELECT u.email FROM user u WHERE a = $1::numeric(10,2)",
}

var otherStatements = []string{
	"", ";", "SELECT", "SELECT (1", "SELECT 'a", "SELECT 1 /*", "SELECT 1\x00",
	"SELECT 1; DELETE FROM t", "SELECT 1; SELECT 2", "SELECT 1 DELETE FROM t", "SHOW TABLES; DROP TABLE t",
	"DELETE FROM t", "UPDATE t SET a = 1", "CALL p()", "SET a = 1", "PRAGMA user_version = 1", "COPY t TO '/tmp/a'",
	"WITH d AS (DELETE FROM t RETURNING *) SELECT * FROM d", "WITH d AS (SELECT 1) INSERT INTO t SELECT * FROM d",
	"SELECT * INTO u FROM t", "SELECT a INTO u", "SELECT 1into u", "SELECT 1. INTO u", "SELECT a FROM t INTO OUTFILE '/tmp/a'", "SELECT @a := 1",
	"SELECT * FROM t FOR UPDATE", "SELECT * FROM (SELECT * FROM t FOR SHARE) u", "SELECT * FROM t LOCK IN SHARE MODE",
	"EXPLAIN ANALYZE DELETE FROM t", "EXPLAIN (ANALYZE) SELECT 1 INTO u", "EXPLAIN DELETE FROM t", "DESCRIBE ANALYZE SELECT 1",
	"SELECT nextval('s')", "SELECT s.nextval", "SELECT NEXT VALUE FOR s", "SELECT 1 ORDER BY pg_sleep (1)", `SELECT "set_config"('a', 'b', false)`, "SELECT app.count(1)",
	"SELECT * FROM dblink('a', 'b')", "SELECT load_extension('a')", "SELECT * FROM pragma_optimize", "SHOW TABLES WHERE sleep(1)",
	"SELECT (1).pg_sleep", "SELECT f.pg_sleep FROM abs(1) f", "SELECT abs.pg_sleep FROM abs(1)", `SELECT U&"\0066".pg_sleep FROM abs(1) f`,
	"SELECT int4.write_row FROM cast(1 AS int)", "SELECT btrim.write_row FROM trim('a')", "SELECT u.pg_create_physical_replication_slot FROM user u",
	"PRAGMA table_info = a", "PRAGMA optimize", "SELECT :a::numeric(1/*); DELETE FROM t; --*/)", "SELECT $1::a::b(1/*); DELETE FROM t; --*/)",
	"SELECT 1 /*! INTO OUTFILE 'a' */", "SELECT 1 /*M! FOR UPDATE */", "SELECT /*+ SET_VAR(a=1) */ 1", "SELECT 1 /* /* */ + '*/; DELETE FROM t; -- '",
	"SELECT 1 --1; DELETE FROM t", "SELECT 1 -- a\r; DELETE FROM t", "SELECT 1 # '\n; DELETE FROM t; -- '",
	`SELECT 'a\', '; DELETE FROM t; -- '`, `SELECT "a\", "; DELETE FROM t; -- "`, "SELECT $$'$$; DELETE FROM t; -- '", "SELECT `a; DELETE FROM t; `",
	"SELECT a[']; DELETE FROM t; -- ']", "SELECT 1 <@abs(');DELETE/**/FROM/**/t;--')",
	"SELECT " + strings.Repeat("(", 1000) + "1" + strings.Repeat(")", 1000),
}

func TestIsReadOnly(t *testing.T) {
	for _, statement := range readOnlyStatements {
		assert.True(t, sqlquery.IsReadOnly(statement), statement)
	}
	for _, statement := range otherStatements {
		assert.False(t, sqlquery.IsReadOnly(statement), statement)
	}
}

// FuzzIsReadOnly checks that a read-only statement leaves no string or comment open that could hide a suffix.
func FuzzIsReadOnly(f *testing.F) {
	for _, statement := range append(readOnlyStatements, otherStatements...) {
		f.Add(statement)
	}
	f.Fuzz(func(t *testing.T, statement string) {
		if sqlquery.IsReadOnly(statement) {
			for _, suffix := range []string{"\n; DELETE FROM t", "\nINTO OUTFILE 'a'", "\n+ pg_sleep(1)"} {
				assert.False(t, sqlquery.IsReadOnly(statement+suffix), suffix)
			}
		}
	})
}
