// A table in JSON: objects with a value for each column, as a list, as lines, alone, or under "instances".
#pragma once

#include "bare_json.h"

namespace bare_json {

struct Key {
    std::string name;
    size_t count = 0, first_row = 0;
    int column = -1;  // None, for a key that the model does not read.
};

struct RecordColumn {
    size_t input = 0;
    bool may_be_absent = false;
};

// `scan` lists the keys. The caller then gives each its column, and `fill` reads the values.
class RecordReader : Walker {
  public:
    std::vector<Key> keys;
    std::vector<RecordColumn> columns;  // In the order of their inputs' data.
    std::vector<Column> inputs;         // `values` is the count of an input's columns.
    const char *layout = "object";
    size_t rows = 0;
    // Where the reader stands, for an error's message.
    size_t row = 0;
    int column = -1;

    void scan(const Buffer &body, size_t max_keys, size_t lines_from) {
        GilReleased released(body.size());
        first_line = lines_from;
        each_record(body, [&] {
            each([&](size_t) {
                auto [found, is_new] = by_name.try_emplace(key(), keys.size());
                if (is_new) {
                    if (keys.size() == max_keys)
                        throw std::invalid_argument("there are over " + std::to_string(max_keys) + " different keys");
                    // No column has so long a name, and it would be copied several times over.
                    if (found->first.size() > MAX_KEY_BYTES) cursor.fail("a key is too long", cursor.at);
                    keys.push_back({found->first, 0, row});
                }
                ++keys[found->second].count;
                skip_value(0);
            });
        });
    }

    void fill(const Buffer &body, bool is_lenient) {
        GilReleased released(body.size() + rows * columns.size());
        for (Column &input : inputs) input.data.reserve(rows * input.values * ITEM_BYTES[input.datatype]);
        std::vector<std::string_view> cells(columns.size());
        each_record(body, [&] {
            std::fill(cells.begin(), cells.end(), std::string_view());
            bool has_any = false;
            each([&](size_t) {
                column = keys[by_name.at(key())].column;
                cursor.next();
                const char *start = cursor.at;
                skip_value(0);
                if (column < 0) return;
                if (!cells[column].empty()) throw std::invalid_argument("it is given twice");
                cells[column] = {start, size_t(cursor.at - start)};
                has_any = true;
            });
            column = -1;
            if (!has_any) throw std::invalid_argument("it has none of the model's columns");
            for (column = 0; size_t(column) < columns.size(); ++column) add(cells[column], columns[column], is_lenient);
            column = -1;
        });
    }

  private:
    static constexpr size_t MAX_KEY_BYTES = 1024;

    std::unordered_map<std::string, size_t> by_name;
    size_t first_line = 0;

    template <class Record>
    void each_record(const Buffer &body, Record record) {
        begin(body.text());
        rows = 0;
        auto read = [&](size_t number) {
            row = number;
            if (cursor.next() != '{') cursor.expected("an object with a value for each column", cursor.at);
            record();
            ++rows;
        };
        auto read_list = [&] { each([&](size_t index) { read(index + 1); }); };
        if (!first_line && cursor.next() == '[') {
            layout = "list";
            read_list();
        } else if (!first_line && take_instances()) {
            layout = "instances";
            read_list();
            require('}', "'}', since \"instances\" is the only key");
        } else {
            size_t line = std::max<size_t>(first_line, 1);
            for (const char *counted = cursor.body; cursor.next(), cursor.at != cursor.end;) {
                if (rows || first_line) layout = "lines";
                line += std::count(counted, cursor.at, '\n');
                counted = cursor.at;
                read(line);
            }
        }
        row = 0;
        finish();
    }

    bool take_instances() {
        Cursor start = cursor;
        if (cursor.take('{') && cursor.next() == '"' && key() == "instances" && cursor.next() == '[') return true;
        cursor = start;
        return false;
    }

    void add(std::string_view cell, const RecordColumn &place, bool is_lenient) {
        Column &input = inputs[place.input];
        Datatype datatype = input.datatype;
        if (cell.empty() && !place.may_be_absent) throw std::invalid_argument("the record lacks it");
        if (cell.empty() || cell == "null") {
            if (datatype >= FP16 && datatype <= FP64)
                cell = "NaN";
            else if (datatype == BYTES && is_lenient)
                cell = "\"\"";
            else
                throw std::invalid_argument(std::string("the value is missing, which ") + DATATYPE_NAMES[datatype] +
                                            " cannot hold");
        } else if (is_lenient && datatype != BOOL && datatype != BYTES && (cell == "true" || cell == "false")) {
            cell = cell == "true" ? "1" : "0";
        } else if (cell[0] == '[') {
            throw std::invalid_argument("expected one value, found an array");
        }
        // A string's length takes four bytes, and its text no more than it does in JSON.
        size_t offset = input.data.size(), room = datatype == BYTES ? cell.size() + 4 : ITEM_BYTES[datatype];
        input.data.resize(offset + room);
        Cursor span{cell.data(), cell.data(), cell.data() + cell.size()};
        input.data.resize(offset + parse_data(span, datatype, Shape(), {input.data.data() + offset, room}));
    }
};

// Of every character that may end a cell of CSV.
inline size_t count_separators(const Buffer &body) {
    GilReleased released(body.size());
    std::string_view text = body.text();
    return std::count_if(text.begin(), text.end(), [](char c) {
        return (c == ',') | (c == ';') | (c == '\t') | (c == '|') | (c == '\n') | (c == '\r');
    });
}

}  // namespace bare_json
