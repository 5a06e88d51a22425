package policy

import (
	"iter"
	"math/bits"
	"slices"
)

// bitSet is a set of small non-negative integers, usually rule indexes in the order of evaluation.
type bitSet []uint64

func newBitSet(size int) bitSet { return make(bitSet, (size+63)/64) }

func (s bitSet) add(index int)    { s[index/64] |= 1 << (index % 64) }
func (s bitSet) remove(index int) { s[index/64] &^= 1 << (index % 64) }

func (s bitSet) countBits() (count int) {
	for _, word := range s {
		count += bits.OnesCount64(word)
	}
	return count
}

// intersect yields the integers that are in both sets, in ascending order.
func (s bitSet) intersect(other bitSet) iter.Seq[int] {
	return func(yield func(int) bool) {
		for i := range s {
			for word := s[i] & other[i]; word != 0; word &= word - 1 {
				if !yield(i*64 + bits.TrailingZeros64(word)) {
					return
				}
			}
		}
	}
}

// sparseSet stores only the non-zero words of a bitSet, so that the index size is linear in the number of rules.
type sparseSet []posting

type posting struct {
	word int
	bits uint64
}

// insert adds index, which must not be less than any existing member.
func (s sparseSet) insert(index int) sparseSet {
	if len(s) == 0 || s[len(s)-1].word != index/64 {
		s = append(s, posting{word: index / 64})
	}
	s[len(s)-1].bits |= 1 << (index % 64)
	return s
}

func (s sparseSet) intersects(set bitSet) bool {
	return slices.ContainsFunc(s, func(p posting) bool { return set[p.word]&p.bits != 0 })
}

// valueIndex indexes the rules that require one attribute or argument field to equal one of a list of strings.
type valueIndex struct {
	ruleSet sparseSet
	byValue map[string]sparseSet
}

func (c *valueIndex) add(index int, values []string) {
	if c.byValue == nil {
		c.byValue = map[string]sparseSet{}
	}
	c.ruleSet = c.ruleSet.insert(index)
	for _, value := range values {
		c.byValue[value] = c.byValue[value].insert(index)
	}
}

// filterRules removes from set the indexed rules that list none of values. It overwrites retained.
func (c *valueIndex) filterRules(set, retained bitSet, values ...string) {
	for _, p := range c.ruleSet {
		retained[p.word] = ^p.bits
	}
	for _, value := range values {
		for _, p := range c.byValue[value] {
			retained[p.word] |= p.bits
		}
	}
	for _, p := range c.ruleSet {
		set[p.word] &= retained[p.word]
	}
}

// ruleIndex selects the candidate rules for a call without visiting the other rules.
type ruleIndex struct {
	enabled          bitSet
	enforced, shadow bitSet // with resultFilters, a partition of enabled
	resultFilters    bitSet // enforced or in shadow mode; they take no part in a decision
	inexact          bitSet // rules with attribute conditions that the value indexes do not represent
	trustRules       bitSet
	readsTool        bitSet // rules whose expression reads the variable tool
	attributes       [attributeCount]valueIndex
	fields           []*fieldIndex
}

func newRuleIndex(rules []*rule) *ruleIndex {
	size := len(rules)
	x := &ruleIndex{enabled: newBitSet(size), enforced: newBitSet(size), shadow: newBitSet(size), inexact: newBitSet(size), trustRules: newBitSet(size), readsTool: newBitSet(size)}
	x.resultFilters = newBitSet(size)
	for _, r := range rules {
		if r.Disabled {
			continue
		}
		x.enabled.add(r.index)
		if r.resultFilter != nil {
			x.resultFilters.add(r.index)
		} else if r.Shadow {
			x.shadow.add(r.index)
		} else {
			x.enforced.add(r.index)
		}
		if r.trust != nil {
			x.trustRules.add(r.index)
		}
		if r.mayRead("tool") {
			x.readsTool.add(r.index)
		}
		if !x.addConstraints(r) || r.window != nil || r.trust != nil {
			x.inexact.add(r.index)
		}
	}
	x.fields = indexFields(rules)
	return x
}

// addConstraints indexes at most one constraint per attribute, and reports whether all of r's constraints were indexed.
func (x *ruleIndex) addConstraints(r *rule) (allIndexed bool) {
	var indexed [attributeCount]bool
	allIndexed = true
	for _, c := range r.constraints {
		if c.values == nil || indexed[c.attribute] {
			allIndexed = false
			continue
		}
		indexed[c.attribute] = true
		x.attributes[c.attribute].add(r.index, c.values)
	}
	return allIndexed
}

// filterByAttributes removes from set the rules that mismatch an attribute in the range [first, end).
func (x *ruleIndex) filterByAttributes(set, scratch bitSet, attributes *callAttributes, first, end attribute) {
	for a := first; a < end; a++ {
		if c := &x.attributes[a]; c.ruleSet.intersects(set) {
			c.filterRules(set, scratch, attributes.getValues(a)...)
		}
	}
}

// filterByArguments removes from set the rules that mismatch an indexed field. It reads args only if a rule in set references one.
func (x *ruleIndex) filterByArguments(set, scratch bitSet, args argumentSource) {
	for _, f := range x.fields {
		if f.ruleSet.intersects(set) {
			f.filterRules(set, scratch, args.findValue(f.field))
		}
	}
}
