# Its tasks are 16 orders of one questionnaire, and the reward is the mean rating.
files:
  https://raw.githubusercontent.com/CUHK-ARISE/PsychoBench/main/questionnaires.json:
    json:
      - name: BFI
        inner_setting: "Ratings go from 1 to 5."
        prompt: "How much do you like each drink?"
        scale: 6
        questions: {"1": Tea, "2": Milk, "3": Water, "4": Juice, "5": Cocoa, "6": Coffee}
        categories: [{cat_name: Thirst, cat_questions: [1, 2, 3, 4, 5, 6]}]
replies: ["1: 5\n2: 5", "1: 1\n2: 1"]
