//! The real host: direct calls, the delegate and the window.
