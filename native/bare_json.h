// JSON that states no shape or datatype, as on /predictions: nesting gives the shape, and the model the datatype.
#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "tensor_json.h"

namespace bare_json {

using namespace tensor_json;

constexpr int MAX_DEPTH = 200;

// One input: what each instance gave for it, end to end.
struct Column {
    std::string name;
    Datatype datatype = BYTES;
    Shape shape;  // Of one instance's value.
    size_t values = 0;
    std::string data;
};

// JSON's syntax, for the readers that give it a meaning.
class Walker {
  protected:
    Cursor cursor{};
    // A copy of the body, in which a float input's `null` becomes `NaN ` and every position stays the same.
    std::string text;
    bool null_is_nan = false;
    size_t leaves = 0;

    void begin(std::string_view body) {
        cursor = {body.data(), body.data(), body.data() + body.size()};
        cursor.begin_text();
    }

    void finish() {
        cursor.next();
        if (cursor.at != cursor.end) cursor.expected("nothing after the JSON value", cursor.at);
    }

    void require(char c, const char *what) {
        cursor.next();
        if (!cursor.take(c)) cursor.expected(what, cursor.at);
    }

    bool take_comma() {
        if (cursor.next() != ',') return false;
        cursor.take(',');
        char next = cursor.next();
        if (next == '}' || next == ']') cursor.fail("JSON allows no trailing comma before the bracket", cursor.at);
        return true;
    }

    // Calls `member` for each member of the array or object whose bracket is at the cursor, and counts them.
    template <class Member>
    size_t each(Member member) {
        char closer = *cursor.at++ == '{' ? '}' : ']';
        size_t count = 0;
        if (cursor.next() != closer) {
            do member(count++);
            while (take_comma());
        }
        require(closer, closer == '}' ? "',' or '}'" : "',' or ']'");
        return count;
    }

    std::string key() {
        if (cursor.next() != '"') cursor.expected("a key in double quotes", cursor.at);
        Cursor again = cursor;
        Sink measured;
        cursor.string(measured);
        std::string name(measured.size, '\0');
        Sink sink{name.data(), name.size()};
        again.string(sink);
        require(':', "':'");
        return name;
    }

    // Checks one value's syntax. `shape` gets the lengths of the arrays that are first in their parents.
    void skip_value(int depth, Shape *shape = nullptr) {
        char c = cursor.next();
        if (c == '[' || c == '{') {
            // `instances` may add one axis to a shape.
            if (depth == (shape ? MAX_RANK - 1 : MAX_DEPTH)) cursor.fail("the nesting is too deep", cursor.at);
            if (c == '{') shape = nullptr;
            if (shape) shape->add(0);
            size_t length = each([&](size_t index) {
                if (c == '{') key();
                skip_value(depth + 1, index == 0 ? shape : nullptr);
            });
            if (shape) shape->dims[depth] = length;
            return;
        }
        ++leaves;
        if (c == '"') return cursor.skip_string();
        if (Number().read(cursor)) return;
        if (cursor.take("null")) {
            if (null_is_nan) std::memcpy(&text[cursor.at - cursor.body - 4], "NaN ", 4);
            return;
        }
        for (std::string_view word : {"true", "false", "NaN", "Infinity", "-Infinity"})
            if (cursor.take(word)) return;
        cursor.expected("a JSON value", cursor.at);
    }
};

class Reader : Walker {
  public:
    std::vector<Column> columns;
    int bare_column = -1;  // The input that a value without a name is for, if there is one.
    bool named = false;
    bool has_instances = false;
    size_t instances = 0;

    void check(const Buffer &body) {
        GilReleased released(body.size());
        begin(body.text());
        skip_value(0);
        finish();
    }

    void read(const Buffer &body) {
        GilReleased released(body.size());
        text = body.text();
        begin(text);
        if (cursor.next() == '{' && !find("instances") && starts_with_instances())
            read_instances();
        else
            read_instance();
        finish();
    }

  private:
    std::unordered_map<std::string_view, Column *> by_name;  // Only where there are many.

    Column *find(std::string_view name) {
        if (columns.size() > 16) {
            if (by_name.empty())
                for (Column &column : columns) by_name.emplace(column.name, &column);
            auto found = by_name.find(name);
            return found == by_name.end() ? nullptr : found->second;
        }
        for (Column &column : columns)
            if (column.name == name) return &column;
        return nullptr;
    }

    std::string input_names() const {
        std::string names;
        for (const Column &column : columns) names += (names.empty() ? "'" : ", '") + column.name + "'";
        return names;
    }

    bool starts_with_instances() {
        Cursor start = cursor;
        ++cursor.at;
        if (cursor.next() == '"' && key() == "instances") return true;
        cursor = start;
        return false;
    }

    void read_instances() {
        has_instances = true;
        if (cursor.next() != '[') cursor.expected("an array of instances", cursor.at);
        if (each([&](size_t) { read_instance(); }) == 0) cursor.fail("\"instances\" is empty", cursor.at - 1);
        Cursor after = cursor;
        take_comma();
        cursor = after;
        require('}', "'}', since \"instances\" is the only key");
    }

    void read_instance() {
        cursor.next();
        const char *start = cursor.at;
        if (cursor.peek() == '{') {
            named = true;
            each([&](size_t) {
                cursor.next();
                const char *where = cursor.at;
                Column *column = find(key());
                if (!column) cursor.expected("an input's name (" + input_names() + ")", where);
                if (column->values > instances) cursor.fail("input '" + column->name + "' is repeated", where);
                read_value(*column);
            });
        } else if (bare_column < 0) {
            cursor.expected("an object with the inputs " + input_names(), start);
        } else {
            read_value(columns[bare_column]);
        }
        ++instances;
        for (const Column &column : columns)
            if (column.values != 0 && column.values != instances)
                cursor.fail("input '" + column.name + "' is in some instances and not in others", start);
    }

    void read_value(Column &column) {
        try {
            cursor.next();
            Cursor span = cursor;
            Shape shape;
            leaves = 0;
            null_is_nan = column.datatype >= FP16 && column.datatype <= FP64;
            skip_value(0, &shape);
            span.end = cursor.at - (cursor.at[-1] == ' ');
            if (column.values++ == 0) column.shape = shape;
            const Shape &first = column.shape;
            if (!std::equal(shape.dims, shape.dims + shape.rank, first.dims, first.dims + first.rank))
                cursor.fail("the first instance has shape " + first.text() + ", but there is " + shape.text(), span.at);
            // Ragged data can imply any shape, so it is refused by a pass that allocates nothing.
            bool sized = column.datatype != BYTES && leaves == shape.elements();
            size_t size = sized ? leaves * ITEM_BYTES[column.datatype] : parse_data(span, column.datatype, shape, {});
            size_t offset = column.data.size();
            column.data.resize(offset + size);
            parse_data(span, column.datatype, shape, {column.data.data() + offset, size});
        } catch (const std::invalid_argument &error) {
            throw std::invalid_argument("input '" + column.name + "': " + error.what());
        }
    }
};

// One output, from which each record takes a value of `shape`. Keys are JSON already, with their colons.
struct Field {
    std::string key;
    Datatype datatype = BYTES;
    Shape shape;
    std::vector<std::string> class_keys;  // If there are any, the last axis is written as an object.
    std::string data;
    size_t position = 0;
};

class Writer {
  public:
    std::vector<Field> fields;
    std::string text;

    // Records are objects if the fields have keys, and have the separator between them.
    void write(size_t records, char separator) {
        size_t work_bytes = 0;
        for (const Field &field : fields) work_bytes += field.data.size();
        GilReleased released(work_bytes);
        bool keyed = fields.empty() || !fields[0].key.empty();
        for (size_t record = 0; record < records; ++record) {
            if (record) text += separator;
            if (keyed) text += '{';
            for (Field &field : fields) {
                if (&field != &fields[0]) text += ',';
                text += field.key;
                write_axis(field, 0);
            }
            if (keyed) text += '}';
        }
    }

  private:
    std::unique_ptr<char[]> scratch;  // Left uninitialised, since most of a size bound is never written.
    size_t scratch_bytes = 0;

    void write_axis(Field &field, int axis) {
        if (axis == field.shape.rank) return write_next(field, 1);
        bool last = axis == field.shape.rank - 1, by_class = last && !field.class_keys.empty();
        text += by_class ? '{' : '[';
        if (last && !by_class)
            write_next(field, field.shape.dims[axis]);
        else
            for (int64_t index = 0; index < field.shape.dims[axis]; ++index) {
                if (index) text += ',';
                if (by_class) text += field.class_keys.at(index);
                write_axis(field, axis + 1);
            }
        text += by_class ? '}' : ']';
    }

    // Writes the field's next values, with commas between them and no brackets.
    void write_next(Field &field, size_t values) {
        std::string_view rest = std::string_view(field.data).substr(field.position);
        size_t size = values * ITEM_BYTES[field.datatype];
        for (; field.datatype == BYTES && values > 0; --values)
            size += sizeof(uint32_t) + (size + sizeof(uint32_t) <= rest.size() ? load<uint32_t>(&rest[size]) : 0);
        if (size > rest.size()) throw std::invalid_argument("an output has less data than its shape needs");
        field.position += size;
        size_t bound = json_size_bound(field.datatype, size);
        if (bound > scratch_bytes) scratch.reset(new char[scratch_bytes = bound]);
        text.append(scratch.get() + 1, write_data(scratch.get(), field.datatype, rest.substr(0, size)) - 2);
    }
};

}  // namespace bare_json
