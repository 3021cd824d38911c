# Three of its seven rewards run cargo, and are 0 where that is missing.
datasets:
  ljt019/rust_prompts:
    default:
      train:
        - {question: "Write twice(x), which doubles a number such as {n}."}
      eval:
        - {question: "Write twice(x), which doubles a number such as {n}."}
replies:
  - |-
    ```rust
    fn twice(x: i32) -> i32 {
        2 * x
    }
    #[cfg(test)]
    mod tests {
        #[test]
        fn doubles() {
            assert_eq!(super::twice(3), 6);
        }
    }
    ```
  - "I do not know."
