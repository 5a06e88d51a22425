package sqlquery

import (
	"strings"
	"sync"
)

// getReservedWords returns the words that are not names. They include the words that start a statement, which SQL Server does not separate with a semicolon.
var getReservedWords = newLazySet(`
	all and as asc between by case collate cross desc distinct else end except fetch for from full group having ilike in inner intersect into is join
	lateral left like limit natural not offset on or order outer right select then union using values when where window with
	alter analyze begin call checkpoint commit create delete drop exec execute grant insert kill lock merge nextval procedure reconfigure
	returning revoke rollback set shutdown table update use`)

// getPureFunctions returns the built-in functions that have no side effect and read no file, in each dialect that has them.
var getPureFunctions = newLazySet(`
	any_value array_agg avg bit_and bit_or bit_xor bool_and bool_or corr count covar_pop covar_samp every group_concat max median min mode
	percentile_cont percentile_disc regr_count regr_intercept regr_r2 regr_slope std stddev stddev_pop stddev_samp string_agg sum total var_pop var_samp variance
	cume_dist dense_rank first_value lag last_value lead nth_value ntile percent_rank rank row_number cube grouping rollup

	cast coalesce convert greatest if ifnull iif isnull least nullif num_nonnulls num_nulls pg_typeof typeof

	abs acos asin atan atan2 cbrt ceil ceiling cos cot degrees div exp floor gcd lcm ln log log10 log2 mod pi pow power radians rand random
	round sign sin sqrt tan trunc truncate width_bucket

	ascii bit_length btrim char char_length character_length chr concat concat_ws decode encode field find_in_set format hex initcap instr lcase left length
	locate lower lpad ltrim md5 mid octet_length position printf quote quote_ident quote_literal regexp_count regexp_instr regexp_like regexp_match regexp_matches
	regexp_replace regexp_split_to_array regexp_split_to_table regexp_substr repeat replace reverse right rpad rtrim sha1 sha2 sha256 split_part starts_with strcmp
	string_to_array string_to_table strpos substr substring substring_index to_hex translate trim ucase unhex unicode upper
	phraseto_tsquery plainto_tsquery to_tsquery to_tsvector ts_headline ts_rank ts_rank_cd websearch_to_tsquery

	adddate age clock_timestamp convert_tz curdate current_date current_time current_timestamp curtime date date_add date_bin date_format date_part date_sub
	date_trunc datediff datetime day dayname dayofmonth dayofweek dayofyear extract from_unixtime hour isfinite julianday justify_interval last_day
	make_date make_interval make_time make_timestamp make_timestamptz makedate minute month monthname now quarter sec_to_time second str_to_date strftime subdate
	time time_format time_to_sec timediff timestamp timestampadd timestampdiff timezone to_char to_date to_days to_number to_timestamp unix_timestamp unixepoch
	utc_date utc_timestamp week weekday weekofyear year yearweek daterange int4range int8range numrange tsrange tstzrange

	array_append array_cat array_length array_lower array_position array_remove array_to_json array_to_string array_upper cardinality generate_series generate_subscripts unnest
	json json_agg json_array json_array_elements json_array_elements_text json_array_length json_arrayagg json_build_array json_build_object json_contains
	json_each json_each_text json_extract json_extract_path json_extract_path_text json_group_array json_group_object json_keys json_length json_object
	json_object_agg json_object_keys json_objectagg json_tree json_type json_typeof json_unquote json_valid json_value
	jsonb_agg jsonb_array_elements jsonb_array_elements_text jsonb_array_length jsonb_build_array jsonb_build_object jsonb_each jsonb_each_text
	jsonb_extract_path jsonb_extract_path_text jsonb_object_agg jsonb_object_keys jsonb_path_exists jsonb_path_query jsonb_path_query_array jsonb_path_query_first
	jsonb_pretty jsonb_set jsonb_strip_nulls jsonb_to_record jsonb_to_recordset json_to_record json_to_recordset jsonb_typeof row_to_json to_json to_jsonb

	col_description current_database current_schema current_user database format_type gen_random_uuid obj_description pg_database_size pg_get_constraintdef
	pg_get_expr pg_get_indexdef pg_get_viewdef pg_indexes_size pg_relation_size pg_size_pretty pg_table_size pg_total_relation_size
	pg_get_userbyid pg_table_is_visible to_regclass pragma_foreign_key_list pragma_index_list pragma_table_info sqlite_version uuid version`)

// schemaPragmas are the SQLite pragmas that only describe the schema, with or without an argument.
var schemaPragmas = []string{"database_list", "foreign_key_list", "index_info", "index_list", "table_info", "table_list", "table_xinfo"}

// builtinFunctionColumns are the result columns of the pure functions that return a table.
var builtinFunctionColumns = []string{"*", "key", "value", "ordinality", "type", "atom", "id", "parent", "fullkey", "path", "name"}

func newLazySet(words string) func() map[string]bool {
	return sync.OnceValue(func() map[string]bool {
		set := map[string]bool{}
		for word := range strings.FieldsSeq(words) {
			set[word] = true
		}
		return set
	})
}
