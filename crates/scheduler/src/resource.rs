//! How resource names nest.

/// The path from `*` down to a resource: `file:src/a.py` is `file`, `src`, `a.py`.
///
/// A segment with a `*` in it may stand for anything, so the path ends before it.
pub fn segments(resource: &str) -> impl Iterator<Item = &str> {
    resource
        .split([':', '/'])
        .filter(|segment| !segment.is_empty())
        .take_while(|segment| !segment.contains('*'))
}

/// The narrower of two resources, if one covers the other.
pub fn overlap<'a>(a: &'a str, b: &'a str) -> Option<&'a str> {
    let nested = segments(a).zip(segments(b)).all(|(a, b)| a == b);
    let a_is_narrower = segments(a).count() >= segments(b).count();
    nested.then_some(if a_is_narrower { a } else { b })
}

#[cfg(test)]
mod tests {
    use super::overlap;

    #[test]
    fn resources_nest_by_whole_segments() {
        assert_eq!(overlap("file:src", "file:src/a"), Some("file:src/a"));
        assert_eq!(overlap("file:src", "file:src2"), None);
        assert_eq!(overlap("file:*", "file:/a"), Some("file:/a"));
        assert_eq!(overlap("browser:tab", "*"), Some("browser:tab"));
        assert_eq!(overlap("db:user-*", "db:orders"), Some("db:orders"));
        assert_eq!(overlap("db:a", "db:a:1"), Some("db:a:1"));
        assert_eq!(overlap("db:a", "file:a"), None);
    }
}
