//! Tables that read well in a terminal and can be pasted into a page.

/// Prints the first column to the left and the others, which hold figures, to the right.
pub fn print_table(header: &[String], rows: &[Vec<String>]) {
    let width_of = |column: usize| {
        let cells = rows.iter().map(|row| &row[column]).chain([&header[column]]);
        cells.map(|cell| cell.chars().count()).fold(3, usize::max)
    };
    let widths: Vec<_> = (0..header.len()).map(width_of).collect();
    let print_row = |row: &[String]| {
        print!("| {:<1$} |", row[0], widths[0]);
        for (cell, width) in row.iter().zip(&widths).skip(1) {
            print!(" {cell:>width$} |");
        }
        println!();
    };

    let mut rule: Vec<_> = widths.iter().map(|width| "-".repeat(width - 1) + ":").collect();
    rule[0] = "-".repeat(widths[0]);
    println!();
    print_row(header);
    print_row(&rule);
    rows.iter().for_each(|row| print_row(row));
}
