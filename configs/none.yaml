passes: []
