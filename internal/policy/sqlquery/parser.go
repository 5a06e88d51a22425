// Package sqlquery recognizes SQL that only reads. It is a recursive-descent parser whose grammar has only the read-only
// statements of PostgreSQL, MySQL and SQLite, so a construct that it does not know is a syntax error.
package sqlquery

import (
	"slices"
	"strings"
	"unicode/utf8"
)

const (
	maxLength = 256 << 10
	maxDepth  = 200
)

// IsReadOnly reports whether text is one statement that modifies no data and takes no row lock.
func IsReadOnly(text string) bool {
	if len(text) > maxLength || !utf8.ValidString(text) || strings.Contains(text, "\x00") {
		return false
	}
	tokens, ok := tokenize(text)
	if !ok {
		return false
	}
	p := &parser{tokens: tokens}
	p.parseStatement()
	p.accept(";")
	return !p.failed && len(p.tokens) == 0 && !p.hasCallInColumnNotation()
}

// parser validates tokens and builds no tree. After a failure it has no tokens, which ends every loop.
type parser struct {
	tokens []token
	failed bool
	depth  int

	qualifiedColumns []qualifiedColumn
	functionColumns  map[string][]string // by the alias of a function in FROM, the columns that it declares
}

type qualifiedColumn struct{ table, column string }

func (p *parser) require(condition bool) {
	if !condition {
		p.failed, p.tokens = true, nil
	}
}

func (p *parser) peek(offset int) token {
	if offset >= len(p.tokens) {
		return token{}
	}
	return p.tokens[offset]
}

func (p *parser) advance() token {
	next := p.peek(0)
	if p.require(next.kind != kindEnd); !p.failed {
		p.tokens = p.tokens[1:]
	}
	return next
}

// isAnyOf reports whether t is one of the given keywords or symbols.
func (t token) isAnyOf(texts ...string) bool {
	return (t.kind == kindWord || t.kind == kindSymbol) && slices.Contains(texts, t.text)
}

func (t token) isName() bool {
	return t.kind == kindQuoted || t.kind == kindWord && !getReservedWords()[t.text]
}

// accept consumes a sequence of keywords or symbols, if all of it follows.
func (p *parser) accept(sequence ...string) bool {
	for offset, text := range sequence {
		if !p.peek(offset).isAnyOf(text) {
			return false
		}
	}
	p.tokens = p.tokens[len(sequence):]
	return true
}

func (p *parser) acceptAnyOf(texts ...string) bool {
	return p.peek(0).isAnyOf(texts...) && p.accept(p.peek(0).text)
}

func (p *parser) expect(sequence ...string) { p.require(p.accept(sequence...)) }

// parseList parses one or more items, separated by commas.
func (p *parser) parseList(parseItem func()) {
	for parseItem(); p.accept(","); {
		parseItem()
	}
}

// parseNested bounds the depth of recursion.
func (p *parser) parseNested(parse func()) {
	p.depth++
	if p.require(p.depth <= maxDepth); !p.failed {
		parse()
	}
	p.depth--
}

func (p *parser) parseParenthesized(parseContent func()) {
	p.expect("(")
	p.parseNested(parseContent)
	p.expect(")")
}

func (p *parser) parseName() string {
	p.require(p.peek(0).isName())
	return p.advance().text
}

// parseQualifiedName returns the parts of a name such as schema.table or table.*. A reserved word may follow a dot.
func (p *parser) parseQualifiedName() []string {
	parts := []string{p.parseName()}
	for p.accept(".") {
		part := p.advance()
		p.require(part.kind == kindQuoted || part.isAnyOf("*") || part.kind == kindWord && part.text != "nextval")
		parts = append(parts, part.text)
	}
	return parts
}

// parseColumnNames parses an optional list of names in parentheses. Each may have a type.
func (p *parser) parseColumnNames() (names []string) {
	if p.accept("(") {
		p.parseList(func() {
			if names = append(names, p.parseName()); p.peek(0).isName() {
				p.parseType()
			}
		})
		p.expect(")")
	}
	return names
}

// hasCallInColumnNotation reports whether a column such as f.pg_sleep may be a function call, as it is in PostgreSQL if f is a function in FROM.
// PostgreSQL also reads a table name such as user as a function, so the prefixes of its system functions count for any table.
func (p *parser) hasCallInColumnNotation() bool {
	return slices.ContainsFunc(p.qualifiedColumns, func(c qualifiedColumn) bool {
		if strings.HasPrefix(c.column, "pg_") || strings.HasPrefix(c.column, "lo_") {
			return true
		}
		declared, isFunction := p.functionColumns[c.table]
		return isFunction && !slices.Contains(declared, c.column) && !slices.Contains(builtinFunctionColumns, c.column)
	})
}
