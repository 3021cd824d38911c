needs: Docker and a container image of Lean 4
stops_with: needs Docker
datasets:
  kfdong/STP_Lean_0320:
    default:
      train: [{prompt: "theorem same{n} : {n} = {n} := by", target: rfl}]
replies: ["<sketch>theorem same : 1 = 1 := by rfl</sketch>", "</think>\n```lean4\ntheorem same : 1 = 1 := by rfl\n```"]
