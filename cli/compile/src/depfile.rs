//! Reads the Make rule in which a compiler lists the files that it has read.

/// Returns the prerequisites of the first rule in `text`, or `None` if there is no rule.
pub fn prerequisites(text: &str) -> Option<Vec<String>> {
    let (mut words, mut word, mut characters) = (None::<Vec<String>>, String::new(), text.chars().peekable());
    loop {
        match (characters.next(), characters.peek()) {
            (Some('\\'), Some(' ' | '\t' | '#')) | (Some('$'), Some('$')) => word.extend(characters.next()),
            (Some('\\'), Some('\n')) => _ = characters.next(),
            (end @ (None | Some(' ' | '\t' | '\n')), _) => {
                let word = std::mem::take(&mut word);
                match &mut words {
                    Some(words) => words.extend((!word.is_empty()).then_some(word)),
                    None => words = word.ends_with(':').then(Vec::new),
                }
                if matches!(end, None | Some('\n')) {
                    return words;
                }
            }
            (Some(other), _) => word.push(other),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_first_rule_as_compilers_write_it() {
        for (text, expected) in [
            ("a.o: a.c \\\n /usr/include/b.h\nb.h:\n", Some(&["a.c", "/usr/include/b.h"][..])),
            ("my\\ dir/a.o b.o: \\\n my\\ dir/a\\#1.c $$x.h c:d.h", Some(&["my dir/a#1.c", "$x.h", "c:d.h"])),
            ("a.o:", Some(&[])),
            ("a.o\nb.o: b.c", None),
            ("", None),
        ] {
            assert_eq!(
                prerequisites(text).as_deref().map(|words| words.join("|")),
                expected.map(|words| words.join("|"))
            );
        }
    }
}
