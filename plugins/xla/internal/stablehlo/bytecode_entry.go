package stablehlo

// This file adds a function to a module in bytecode. The file's tables only grow at their ends, and a function refers
// to nothing outside itself but by name. So the module's own operations stay valid without being decoded.

import (
	"encoding/binary"
	"slices"

	"github.com/backplane/backplane/dlpack"
)

// These versions of MLIR's bytecode changed how something that this file writes is encoded.
const (
	versionWithSections      = 2 // An isolated region lies in a section of its own.
	versionWithUseOrders     = 3 // A flag follows a block's arguments.
	versionWithCounts        = 4 // The operations' names are counted, and an argument need not have a location.
	versionWithRegistrations = 5 // An operation's name says whether the writer knew the operation.
)

// These bits say which parts an operation has.
const (
	hasAttributes = 0x01
	hasResults    = 0x02
	hasOperands   = 0x04
	hasRegions    = 0x10
	hasProperties = 0x40
)

// moduleStart is the start of the section of operations, up to the first operation inside the module.
type moduleStart struct {
	// header ends before the module's region.
	header []byte
	// location is the attribute that says where the module came from.
	location uint64
	// sectioned is set if the region lies in a section of its own.
	sectioned bool
	// operations counts the operations inside the module, and rest has them.
	operations uint64
	rest       []byte
}

// readModuleStart marks the bytecode as damaged unless it is one module with one block.
func (b *bytecode) readModuleStart() (m moduleStart) {
	r := b.section(irSection)
	all := r.data
	operations := r.number()
	r.number() // This skips the operation's name.
	mask := slices.Concat(r.bytes(1), []byte{0})[0]
	m.location = r.number()
	for _, part := range []byte{hasAttributes, hasProperties} {
		if mask&part != 0 {
			r.number()
		}
	}
	regions := r.number()
	m.header, m.sectioned = all[:len(all)-len(r.data)], regions&1 != 0 && b.version >= versionWithSections
	if m.sectioned {
		r.bytes(1)
		r = b.read(r.bytes(r.number()))
	}
	blocks, values, block := r.number(), r.number(), r.number()
	m.operations, m.rest = block>>1, r.data
	oneModule := operations == 1<<1 && mask&^(hasAttributes|hasProperties) == hasRegions && regions>>1 == 1
	if !oneModule || blocks != 1 || values != 0 || block&1 != 0 {
		b.damaged = true
	}
	return m
}

// editor has the tables of a module, with what has been added to them.
type editor struct {
	*bytecode
	strings           []string
	attributes, types []tableEntry
	// operationNames has the names that were added, each as the index of its string.
	operationNames []uint64
	// known has the index of each thing that was added, so that nothing is added twice.
	known map[addition]uint64
}

// addition names one entry of one of an editor's tables.
type addition struct{ table, dialect, data string }

// withEntry returns the module with e as its function main. rename gives the module's own strings their new values.
func (b *bytecode) withEntry(e *entry, callee string, rename func(string) string) string {
	w := &editor{bytecode: b, attributes: slices.Clone(b.attributes), types: slices.Clone(b.types), known: map[addition]uint64{}}
	for _, s := range b.strings {
		w.strings = append(w.strings, rename(s))
	}
	region := slices.Concat(numbers(1, 0, (b.module.operations+1)<<1), w.function(e, callee), b.module.rest)
	offsets, entries := b.encodeEntries(w.attributes, w.types)
	return b.withSections(map[byte][]byte{
		irSection:      slices.Concat(b.module.header, nested(region, b.module.sectioned)),
		dialectSection: w.dialectsAndNames(),
		stringSection:  encodeStrings(w.strings),
		offsetSection:  offsets,
		entrySection:   entries,
	})
}

// nested returns a region as it follows its operation.
func nested(region []byte, sectioned bool) []byte {
	if !sectioned {
		return region
	}
	return slices.Concat([]byte{irSection}, numbers(uint64(len(region))), region)
}

// dialectsAndNames returns the section of dialects, with the added names of operations at its end.
func (w *editor) dialectsAndNames() []byte {
	out := slices.Clone(w.dialects.header)
	if w.version >= versionWithCounts {
		out = append(out, numbers(w.dialects.nameCount+uint64(len(w.operationNames)))...)
	}
	out = slices.Concat(out, w.dialects.groups, numbers(w.dialects.index("vhlo"), uint64(len(w.operationNames))))
	for _, name := range w.operationNames {
		if w.version >= versionWithRegistrations {
			name = name<<1 | 1
		}
		out = append(out, numbers(name)...)
	}
	return out
}

// add returns the index of a thing in a table. It appends the thing, unless it has been added before.
func add[T any](w *editor, key addition, table *[]T, thing T) uint64 {
	index, known := w.known[key]
	if !known {
		index = uint64(len(*table))
		*table = append(*table, thing)
		w.known[key] = index
	}
	return index
}

func (w *editor) string(s string) uint64 { return add(w, addition{"strings", "", s}, &w.strings, s) }

func (w *editor) entry(name string, table *[]tableEntry, k kind, fields []byte) uint64 {
	data := append(numbers(k.code), fields...)
	return add(w, addition{name, k.dialect, string(data)}, table, tableEntry{dialect: k.dialect, encoded: true, data: data})
}

func (w *editor) attribute(k kind, fields ...uint64) uint64 {
	return w.entry("attributes", &w.attributes, k, numbers(fields...))
}

func (w *editor) typ(k kind, fields ...uint64) uint64 {
	return w.entry("types", &w.types, k, numbers(fields...))
}

// counted returns a list with its length in front.
func counted(list []uint64) []uint64 { return append([]uint64{uint64(len(list))}, list...) }

func (w *editor) element(e *Element) uint64 {
	if e.Part != "" {
		return w.typ(vhloComplexType, w.element(elementNamed(e.Part)))
	}
	return w.typ(kind{"vhlo", e.vhlo})
}

func (w *editor) tensorType(t Type) uint64 {
	var dims []uint64
	for _, n := range t.Dims {
		dims = append(dims, zigzag(n))
	}
	return w.typ(vhloTensorType, append(counted(dims), w.element(t.Element))...)
}

func (w *editor) tensorTypes(e *entry, values []value) (types []uint64) {
	for _, v := range values {
		types = append(types, w.tensorType(e.values[v]))
	}
	return types
}

func (w *editor) vhloString(s string) uint64 { return w.attribute(vhloString, w.string(s)) }

func (w *editor) tensor(t Type, data []byte) uint64 {
	return w.entry("attributes", &w.attributes, vhloTensor, append(numbers(w.tensorType(t), uint64(len(data))), data...))
}

// field is a named attribute of an operation.
type field struct {
	name      string
	attribute uint64
}

// operation returns the start of one of VHLO's operations. mask has the parts that the caller appends. The fields go
// into a dictionary, which every version of the bytecode takes in place of the operation's properties.
func (w *editor) operation(name string, mask byte, fields ...field) []byte {
	name += "_v1"
	index := w.dialects.nameCount + add(w, addition{"names", "", name}, &w.operationNames, w.string(name))
	dictionary := []uint64{uint64(len(fields))}
	for _, f := range fields {
		dictionary = append(dictionary, w.attribute(builtinString, w.string(f.name)), f.attribute)
	}
	attributes := w.attribute(builtinDictionary, dictionary...)
	return slices.Concat(numbers(index), []byte{mask | hasAttributes}, numbers(w.module.location, attributes))
}

// function returns e as the operation that declares main.
func (w *editor) function(e *entry, callee string) []byte {
	var arguments []value
	var argumentAttributes []uint64
	for i, result := range e.receivers() {
		fields := []uint64{0}
		if result != None {
			index := w.attribute(vhloInteger, w.element(TypeOf(dlpack.Int32).Element), zigzag(int64(result)))
			fields = []uint64{1, w.vhloString(aliasing), index}
		}
		arguments, argumentAttributes = append(arguments, value(i)), append(argumentAttributes, w.attribute(vhloDictionary, fields...))
	}
	argumentTypes := w.tensorTypes(e, arguments)
	signature := w.typ(vhloFunctionType, append(counted(argumentTypes), counted(w.tensorTypes(e, e.returned))...)...)
	start := w.operation("func", hasRegions,
		field{"sym_name", w.vhloString("main")},
		field{"sym_visibility", w.vhloString("public")},
		field{"function_type", w.attribute(vhloTypeAttribute, signature)},
		field{"arg_attrs", w.attribute(vhloArray, counted(argumentAttributes)...)},
		field{"res_attrs", w.attribute(vhloArray, 0)})

	region := append(numbers(1, uint64(len(e.values))), w.blockStart(len(e.operations)+1, argumentTypes)...)
	for _, op := range e.operations {
		region = append(region, w.operation(op.name, hasResults|hasOperands, w.fieldsOf(e, &op, callee)...)...)
		region = append(region, numbers(counted(w.tensorTypes(e, op.results))...)...)
		region = append(region, operands(op.operands)...)
	}
	region = slices.Concat(region, w.operation("return", hasOperands), operands(e.returned))
	const oneIsolatedRegion = 1<<1 | 1
	return slices.Concat(start, numbers(oneIsolatedRegion), nested(region, w.version >= versionWithSections))
}

// blockStart returns what precedes the operations of a block whose arguments have the given types.
func (w *editor) blockStart(operations int, types []uint64) []byte {
	if len(types) == 0 {
		return numbers(uint64(operations) << 1)
	}
	out := numbers(uint64(operations)<<1|1, uint64(len(types)))
	for _, t := range types {
		if w.version >= versionWithCounts {
			t = t<<1 | 1 // The bit says that a location follows.
		}
		out = append(out, numbers(t, w.module.location)...)
	}
	if w.version >= versionWithUseOrders {
		out = append(out, 0)
	}
	return out
}

func (w *editor) fieldsOf(e *entry, op *operation, callee string) (fields []field) {
	switch op.name {
	case callOp:
		fields = append(fields, field{"callee", w.vhloString(callee)})
	case constantOp:
		fields = append(fields, field{"value", w.tensor(e.values[op.results[0]], make([]byte, 4))})
	case padOp:
		for _, p := range op.paddings() {
			fields = append(fields, field{p.name, w.tensor(paddingType, binary.LittleEndian.AppendUint64(nil, uint64(p.elements)))})
		}
	}
	return fields
}

func operands(values []value) []byte {
	out := numbers(uint64(len(values)))
	for _, v := range values {
		out = append(out, numbers(uint64(v))...)
	}
	return out
}
